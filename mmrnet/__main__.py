"""`python -m mmrnet`."""

from mmrnet.cli import main

if __name__ == "__main__":
    main()
