from chunkflow.cli.main import main

main(prog_name="chunkflow")
