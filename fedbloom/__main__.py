from fedbloom.cli.main import main

main()
