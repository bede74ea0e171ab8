from strata.cli import main

main(prog_name="strata")
