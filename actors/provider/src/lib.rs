//! Runs containers and relays their traffic unread.
