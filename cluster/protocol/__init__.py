"""The plain values that the other folders exchange: requests, events, jobs, frames and errors. No I/O."""
