"""Runs work on one worker process for each host, and restarts the work that a failure has lost.

driver: Supervisor, WorkerGroup, Watchdog
└── ray::HostActor       one for each host, for as long as the job lasts
    └── graft-forker     the fork server: it keeps JAX imported, and never initializes it
        └── graft-worker forked for each attempt; does the work
"""
