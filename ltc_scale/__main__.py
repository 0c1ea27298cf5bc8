from ltc_scale.cli import main

raise SystemExit(main())
