from simspt.cli.app import main

main()
