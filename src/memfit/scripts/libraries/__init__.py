"""What each library needs in order to run on the simulated GPU. None is imported until the script does so."""
