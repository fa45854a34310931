"""`python -m fiamme`."""

from fiamme.cli.main import main

if __name__ == "__main__":
    main()
