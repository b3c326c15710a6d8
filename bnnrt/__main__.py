from bnnrt.cli import main

main()
