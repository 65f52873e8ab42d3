//! The server's side of Redis's protocol. The `redis` crate has only the client's.

use redis::Value;

use crate::server::{Bytes, Reply};

/// Splits whole commands into their words.
pub fn commands(mut bytes: &[u8]) -> Vec<Vec<Bytes>> {
    let mut commands = Vec::new();
    while !bytes.is_empty() {
        let mut words = Vec::new();
        for _ in 0..read_length(&mut bytes) {
            let length = read_length(&mut bytes);
            words.push(bytes[..length].to_vec());
            bytes = &bytes[length + 2..];
        }
        commands.push(words);
    }
    commands
}

/// Reads a line such as `*3` or `$7`.
fn read_length(bytes: &mut &[u8]) -> usize {
    let end = bytes.iter().position(|byte| *byte == b'\r').expect("a whole line");
    let length = String::from_utf8_lossy(&bytes[1..end]).parse().expect("a length");
    *bytes = &bytes[end + 2..];
    length
}

pub fn write_reply(reply: &Reply, out: &mut Bytes) {
    match reply {
        Ok(value) => write_value(value, out),
        Err(error) => out.extend(format!("-{error}\r\n").bytes()),
    }
}

fn write_value(value: &Value, out: &mut Bytes) {
    match value {
        Value::Nil => out.extend(b"$-1\r\n"),
        Value::Okay => out.extend(b"+OK\r\n"),
        Value::SimpleString(text) => out.extend(format!("+{text}\r\n").bytes()),
        Value::Int(number) => out.extend(format!(":{number}\r\n").bytes()),
        Value::BulkString(bytes) => {
            out.extend(format!("${}\r\n", bytes.len()).bytes());
            out.extend(bytes);
            out.extend(b"\r\n");
        }
        Value::Array(values) => {
            out.extend(format!("*{}\r\n", values.len()).bytes());
            values.iter().for_each(|value| write_value(value, out));
        }
        other => panic!("the simulator cannot pass on {other:?}"),
    }
}
