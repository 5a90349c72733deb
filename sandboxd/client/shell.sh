# The sandbox's side of `box.shell()`. Usage: sh -c SCRIPT sh ready|resume|send|close NAME merged|apart
#
# The shell is a background process that reads its lines from the FIFO `lines`, so it outlives a fork, a pause
# and a restart of the daemon. Each line is an ordinary command, `send`, which lends the shell its stdout and
# stderr and ends with the line's status. Statuses come through the FIFO `statuses`, never through the output.

folder=/dev/shm/.$2

# Runs in the shell. After each line it notes what a successor would need.
prelude='
__sandboxd_save() {
    if [ "${BASH_VERSION-}" ]; then
        declare -p; shopt -p; declare -f; alias -p; umask -p
    else
        set; export -p
    fi >|"$__sandboxd_folder/state"
}
__sandboxd_return() { return "$1"; }
__sandboxd_done() {
    __sandboxd_status=$?
    __sandboxd_save || :
    command echo "$__sandboxd_sender $__sandboxd_status" >>"$__sandboxd_folder/statuses"
}
[ "${BASH_VERSION-}" ] && set +o history +H
[ -s "$1/state" ] && command . "$1/state" && cd -- "$PWD"
__sandboxd_folder=$1 __sandboxd_status=0
set --
trap "__sandboxd_save; exit" USR1
'

# Sets state, parent and session. It fails for a process that has ended.
describe() {
    read -r stat 2>/dev/null <"/proc/$1/stat" || return
    set -- ${stat##*) }
    state=$1 parent=$2 session=$4
    [ "$state" != Z ]
}

start() {
    mkdir -p -m 700 "$folder" && rm -f "$folder/lines" "$folder/statuses" || exit
    mkfifo "$folder/lines" "$folder/statuses" || exit
    exec 3<>"$folder/lines" 4<>"$folder/statuses"
    # An interactive bash outlives a syntax error or an unset variable, as it does on a terminal.
    command -v bash >/dev/null && program="bash --norc --noediting -i" || program=sh
    printf '%s\n' "$prelude" >&3
    become='echo $PPID $$ >"$1/pids"; echo >&4; exec $0 -s "$1" 4>&-'
    # The keeper holds both FIFOs open, so `send` reads their end if the keeper is killed. It goes to the
    # background by killing its parent, since `&` would have every line ignore SIGINT.
    keep='(kill -KILL $$; sh -c "$2" "$0" "$1" <"$1/lines" 3>&-; echo "exited $?" >&4); :'
    { sh -c "$keep" "$program" "$folder" "$become"; } </dev/null >/dev/null 2>&1
    read -r _ <&4
    : >"$folder/busy"
}

# Kill what the shell has started, but for the processes in $1 and their descendants.
kill_all_but() {
    describe "$shell" || describe "$keeper" || return
    ours=$session doomed=' ' found=yes
    while [ "$found" ]; do
        found=
        for path in /proc/[0-9]*; do
            pid=${path#/proc/}
            case " $1 /proc/$shell /proc/$keeper " in *" $path "*) continue ;; esac
            case $doomed in *" $pid "*) continue ;; esac
            describe "$pid" || continue
            case " $shell$doomed" in *" $parent "*) ;; *) [ "$parent.$session" = "1.$ours" ] || continue ;; esac
            # Stopped first, so that none forks or orphans a child meanwhile.
            kill -STOP "$pid" && doomed="$doomed$pid " found=yes
        done
    done
    [ "$doomed" = ' ' ] || kill -KILL $doomed
}

# End the shell in the middle of a line. It saves its state if it still heeds the signal.
stop() {
    kill -STOP "$shell"
    kill_all_but "$1"
    kill -USR1 "$shell"
    kill -CONT "$shell" "$keeper"
    for _ in 1 2 3 4 5 6 7 8 9 10; do
        describe "$shell" && sleep 0.1 || break
    done
    kill -STOP "$shell"
    kill_all_but "$1"
    kill -KILL "$keeper" "$shell"
} 2>/dev/null

keeper= shell= earlier=
{ read -r keeper shell <"$folder/pids" && read -r earlier <"$folder/busy"; } 2>/dev/null
case $1 in
ready | resume)
    if [ "$shell" ]; then
        [ -z "$earlier" ] && [ -p "$folder/lines" ] && [ -p "$folder/statuses" ] &&
            describe "$keeper" && describe "$shell" && [ "$state" != T ] && exit
        stop "${earlier:-$(echo /proc/[0-9]*)}"
    elif [ "$1" = resume ]; then
        exit 1
    fi
    start
    ;;
send)
    # From a file, so that no open quote or here-document can swallow what follows the line.
    cat >"$folder/line" && echo /proc/[0-9]* >"$folder/busy" || exit
    exec 4<"$folder/statuses" 5>&1 6>&2
    [ "$3" = apart ] && stderr=/proc/$$/fd/6 || stderr='&1'
    printf '%s\n' "__sandboxd_sender=$$" '__sandboxd_return "$__sandboxd_status" && :' \
        "command . $folder/line </dev/null >/proc/$$/fd/5 2>$stderr" __sandboxd_done >"$folder/lines"
    while read -r sender status <&4; do
        case $status in '' | *[!0-9]*) continue ;; esac
        case $sender in
        "$$") { true >"$folder/busy"; } 2>/dev/null ;;
        exited) rm -rf "$folder" ;;
        *) continue ;;
        esac
        exit "$status"
    done
    exit 137
    ;;
close)
    [ "$shell" ] && stop ''
    rm -rf "$folder"
    ;;
esac
