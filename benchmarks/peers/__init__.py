"""What easydp is compared with. Each script is one rank, and takes the folder of its `Job`."""
