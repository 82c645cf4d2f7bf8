from mixmin.cli import main_of

main_of()
