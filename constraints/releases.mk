# scripts/write_releases.py writes this file.
MAIN_RELEASE := 0.30
OTHER_RELEASES := 0.16 0.24 0.28 0.32
