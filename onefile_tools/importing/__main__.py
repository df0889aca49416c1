from onefile_tools.importing import main

main()
