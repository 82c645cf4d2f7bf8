"""The subcommands. Each module has `main(parser, argv)`, which adds its options to `parser` and runs."""
