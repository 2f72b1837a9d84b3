from npujax.cli import main

main()
