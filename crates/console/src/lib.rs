//! Internal to Stallage: the web console.
