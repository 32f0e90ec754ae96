from eventsink.cli import main

main()
