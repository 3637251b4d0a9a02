//! A TCP balancer, which stands in for a Service.

use std::io;
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::thread;

/// For the life of the process, passes each connection to `port` on to the next of `backends` that is up.
pub(crate) fn balance(port: u16, backends: Vec<u16>) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).unwrap();
    thread::spawn(move || {
        for (turn, client) in listener.incoming().flatten().enumerate() {
            let mut candidates = backends.iter().cycle().skip(turn % backends.len()).take(backends.len());
            if let Some(server) =
                candidates.find_map(|port| TcpStream::connect((Ipv4Addr::LOCALHOST, *port)).ok())
            {
                pipe(client.try_clone().unwrap(), server.try_clone().unwrap());
                pipe(server, client);
            }
        }
    });
}

fn pipe(mut from: TcpStream, mut to: TcpStream) {
    thread::spawn(move || {
        to.set_nodelay(true).ok();
        io::copy(&mut from, &mut to).ok();
        to.shutdown(Shutdown::Both).ok();
    });
}
