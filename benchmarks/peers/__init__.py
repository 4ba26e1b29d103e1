"""What Tutti is measured beside. `install.sh` puts the servers in `.peers`."""
