/* Does nothing until it is told to end: a pod's pause process, and the quick node's kubelet. */
#include <signal.h>
#include <string.h>
#include <unistd.h>

/* The first process of a PID namespace gets only the signals that it handles. */
static void leave(int signal_number)
{
	_exit(0);
}

int main(int argc, char **argv)
{
	if (argc == 2 && !strcmp(argv[1], "--version"))
		return execl("/bin/cat", "cat", "/run/quick-node/version", NULL);
	signal(SIGTERM, leave);
	for (;;)
		pause();
}
