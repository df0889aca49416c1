from onefile_tools.report import main

main()
