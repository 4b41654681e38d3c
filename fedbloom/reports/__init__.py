"""What is handed on: tables for people, and the pages that hold them."""
