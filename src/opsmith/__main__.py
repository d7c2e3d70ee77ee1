from opsmith.cli.main import main

main()
