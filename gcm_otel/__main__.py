from gcm_otel.cli import main

main()
