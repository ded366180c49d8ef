from lowroll.cli import main

main()
