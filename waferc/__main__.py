from waferc.cli.main import main

main()
