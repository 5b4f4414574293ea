"""`python -m cuvee` is the `cuvee` command."""

from cuvee.cli import main

main()
