from onefile_tools.check import main

main()
