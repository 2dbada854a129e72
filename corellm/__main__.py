from corellm.cli import main

raise SystemExit(main())
