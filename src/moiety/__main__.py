from moiety.cli import main

main()
