import sys

from .boot import main

main(sys.argv[1:])
