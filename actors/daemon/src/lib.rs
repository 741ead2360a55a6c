//! Decides what runs, and with which secrets.
