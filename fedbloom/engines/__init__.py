"""The two ways to run the same ServerApp and ClientApp: in this process, or on Flower's engine."""
