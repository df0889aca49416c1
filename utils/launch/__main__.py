from utils.launch import main

main()
