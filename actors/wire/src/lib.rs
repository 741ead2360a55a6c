//! Frames, scopes and channels, and the payloads that ride them.
