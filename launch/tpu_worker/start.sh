# Starts training in the background. Its process id, log and exit status go to files.
# The first argument names this start, so that a repeat by ssh does nothing. The rest are train's.
mkdir -p marsjax.starts
mkdir "marsjax.starts/$1" 2> /dev/null || exit 0
shift
rm -f marsjax.status marsjax.shown
. marsjax-upload/keys
cd marsjax
# A shutdown signals the wrapper too, which must outlive the run's last save to write its status.
nohup sh -c 'trap : TERM; ../marsjax-venv/bin/python -u launch/train.py "$@"; echo $? > ../marsjax.status' \
  marsjax "$@" > ../marsjax.log 2>&1 < /dev/null &
echo $! > ../marsjax.pid
