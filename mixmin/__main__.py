from mixmin.cli import main

raise SystemExit(main())
