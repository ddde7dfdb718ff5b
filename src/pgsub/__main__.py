from pgsub.cli import main

main()
