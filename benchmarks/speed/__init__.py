"""The main set: throughput, MFU, peak memory and the time to the first step, for dtrainer and its peers."""
