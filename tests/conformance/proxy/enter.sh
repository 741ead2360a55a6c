#!/bin/sh
# Runs as PID 1 of new namespaces, with the link on standard input: makes a root, and becomes the proxy.
set -eu
folder=$1 proxy=$2 programs=$3
exec 3<&0 </dev/null

mkdir "$folder/root"
mount -t tmpfs -o mode=755 none "$folder/root"
cd "$folder/root"
mkdir dev proc shared programs old
mkdir -m 1777 tmp
for name in usr etc bin sbin lib lib64; do
    if [ -L "/$name" ]; then
        cp -P "/$name" .
    elif [ -d "/$name" ]; then
        mkdir "$name"
        mount --rbind -o ro "/$name" "$name"
    fi
done
touch proxy dev/null
mount --bind /dev/null dev/null
ln -s /proc/self/fd/2 dev/stderr
mount --bind -o ro "$proxy" proxy
mount --bind -o ro "$programs" programs
mount --bind "$folder/shared" shared
mount -t proc proc proc
pivot_root . old
umount -l /old
cd /

# SIOCSIFFLAGS: loopback up.
python3 -S -c 'import fcntl, _socket, struct; fcntl.ioctl(_socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))'
exec /proxy
