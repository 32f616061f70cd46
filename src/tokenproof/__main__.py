from tokenproof.cli.main import console

console()
