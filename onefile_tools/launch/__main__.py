from onefile_tools.launch import main

main()
