"""Move a database: python migrate.py SOURCE TARGET"""

import sys
import threading

import pgsub

if len(sys.argv) != 3:
    sys.exit(__doc__)
subscriber = pgsub.Subscriber(source=sys.argv[1], target=sys.argv[2])

check = subscriber.check()
if not check.ok:
    sys.exit("\n".join(str(finding) for finding in check.findings))

subscriber.run(endpos="now")  # copies, catches up, and returns
print("copied", [table.name for table in subscriber.status().tables])

stop = threading.Event()
runner = threading.Thread(target=subscriber.run, kwargs={"stop": stop})  # The next steps need the stream.
runner.start()
try:
    if not subscriber.verify().equal:
        sys.exit("the target differs")
    cutover = subscriber.cutover(max_pause=10)
finally:
    stop.set()
    runner.join()

print(f"{cutover.outcome}: writes paused for {cutover.pause_seconds} s")
subscriber.drop()
