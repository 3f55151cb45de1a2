from transplant.cli import run

run()
