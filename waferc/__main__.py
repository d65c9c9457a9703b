from waferc.cli import main

main()
