from mixmin.cli import search_working_folder_last

search_working_folder_last()

from audit.cli import main  # noqa: E402

raise SystemExit(main())
