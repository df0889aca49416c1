from evals.check import main

main()
