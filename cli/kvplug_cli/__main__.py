from kvplug_cli.main import main

main()
