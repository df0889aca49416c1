from evals.report import main

main()
