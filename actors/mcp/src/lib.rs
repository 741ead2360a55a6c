//! The MCP relay that the proxy and the daemon share.
