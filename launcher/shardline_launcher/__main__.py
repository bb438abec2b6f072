from shardline_launcher.cli import main

main()
