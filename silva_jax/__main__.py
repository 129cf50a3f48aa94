from silva_jax.cli import main

raise SystemExit(main())
